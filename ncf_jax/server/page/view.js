// Draws the page. Ids and titles only ever become text nodes and attributes.

import { requestOf, stepsOf, userOf } from "./state.js";

export const $ = id => document.getElementById(id);

const SOURCES = {
  model: "Ranked by the model.",
  history: "Ranked from the history.",
  popular: "Popular items, since there is no history to go by.",
  cart: "Ranked to complete the cart.",
};
const STRANGER = "The model does not know this user.";
const ACTIONS = { cart: "Cart", pin: "Pin", exclude: "Hide", allow: "Allow" };
const CHIPS = { cart: "In the cart", pin: "Pinned", exclude: "Hidden", allow: "Allowed" };

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const abridge = (texts, most) => (texts.length > most ? [...texts.slice(0, most), "…"] : texts);
const capitalise = text => text[0].toUpperCase() + text.slice(1);
const titleOf = (item, known) => known.get(item)?.title ?? item;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** A screen reader repeats a message whenever it is written, so the same one is not written again. */
export function say(id, text = "") {
  if ($(id).textContent !== text) $(id).textContent = text;
}

/** The keyboard's focus stays in the panel, if what had it is gone. */
function fill(id, children) {
  const hadFocus = $(id).contains(document.activeElement);
  $(id).replaceChildren(...children);
  if (hadFocus) $(id).closest("section").focus({ preventScroll: true });
}

function fillOptions(id, values, preferred) {
  const chosen = values.includes($(id).value) ? $(id).value : (preferred ?? values[0]);
  $(id).replaceChildren(...values.map(value => new Option(value, value, false, value === chosen)));
}

/** main.js handles every button by its `step`. */
const button = (label, about, step) => element("button", { ariaLabel: `${label}: ${about}`, step }, label);

function row({ item, title }, remarks, buttons = [], reason = "") {
  const text = element(
    "div",
    { className: "text" },
    element("span", { className: "title" }, title ?? item),
    reason && element("small", { className: "reason" }, reason),
    element("small", {}, [title && item, ...remarks].filter(Boolean).join(" · ")),
  );
  return element("li", {}, text, buttons.length && element("div", { className: "actions" }, ...buttons));
}

function itemRow(found, kinds, remark, reason) {
  const title = found.title ?? found.item, type = $("type").value;
  const features = abridge(Object.values(found.features ?? {}).map(values => abridge(values, 7).join(", ")), 4);
  const buttons = [[type ? `event.${type}` : "event", `Add ${type}`.trim()], ...kinds.map(kind => [kind, ACTIONS[kind]])];
  const actions = buttons.map(([key, label]) => button(label, title, { key, item: found.item, title }));
  return row(found, [...features, remark], actions, reason);
}

export function showStatus(state, text) {
  $("status").dataset.state = state;
  say("status", text);
}

export function showReady(model) {
  showStatus("ready", `Serving ${model.run}`);
  $("status").title = `${counted(model.users, "user")}, ${counted(model.eligible, "eligible item")}`;
  say("error");
  $("unlock").hidden = true;
}

export function showFailure(failure) {
  showStatus("failed", failure.state ?? "Error");
  say("error", failure.message);
  $("unlock").hidden = failure.status !== 401;
  if (failure.status === 401) $("key").select();
}

export function showModel({ features, event_types: types, targets, max_k }) {
  const names = Object.keys(features);
  $("k").max = max_k;
  [$("features").hidden, $("no-features").hidden] = [!names.length, names.length > 0];
  [$("types").hidden, $("no-types").hidden] = [!types.length, types.length > 0];
  const view = types.find(type => /view|click/.test(type));
  fillOptions("type", types, view ?? types.find(type => !targets.includes(type)));
  fillOptions("feature", names);
  showValues(features);
}

export function showValues(features) {
  const values = features[$("feature").value] ?? [];
  fillOptions("value", values.toSorted(new Intl.Collator("en", { numeric: true }).compare));
}

export function showSettings(state, canUndo) {
  const { user, k, novelty, keep_seen, refit_users } = requestOf(state);
  [$("user").value, $("k").value, $("novelty").value, $("novelty-shown").value] = [user, k, novelty, novelty];
  [$("keep_seen").checked, $("refit_users").checked] = [keep_seen, refit_users];
  [$("undo").disabled, $("reset").disabled] = [!canUndo, state.every(([key]) => key === "user")];
  say("list-title", user ? `For user ${user}` : userOf(state) === "" ? "For a visitor" : "List");
}

export function showChips(state, known) {
  const describe = ({ kind, name, value, factor, item }) => {
    if (kind === "where") return `Only ${name}: ${value}`;
    if (kind === "boost") return `Boost ${name}: ${value} by ${factor}`;
    if (kind === "cap") return `At most ${value} per ${name}`;
    return `${CHIPS[kind] ?? `Added ${name}`.trim()}: ${titleOf(item, known)}`;
  };
  const chip = step => element("button", { ariaLabel: `Remove: ${describe(step)}`, step }, describe(step));
  fill("chips", stepsOf(state).map(step => element("li", {}, chip(step))).reverse());
}

export function showList(list, known, isStranger) {
  const rows = list.items.map(({ item, score, reason, because_of }) => {
    const why = capitalise(because_of ? `${reason} ${titleOf(because_of, known)}` : reason);
    const remark = score === null ? "" : `score\u00a0${score.toFixed(2)}`;
    return itemRow(known.get(item) ?? { item }, ["cart", "pin", "exclude"], remark, why);
  });
  const source = rows.length ? SOURCES[list.source] : "These rules leave no item.";
  say("list-note", isStranger ? `${STRANGER} ${source}` : source);
  say("warnings", list.warnings?.join(" "));
  fill("items", rows);
  $("list-panel").scrollTop = 0;
}

export function showHistory(state, stored, known) {
  const day = time => time && new Date(1000 * time).toISOString().slice(0, 10);
  const events = (stored?.history ?? []).map(event =>
    row(event, [day(event.time), event.event, "value" in event && `value ${event.value}`]),
  );
  const added = stepsOf(state).filter(({ kind }) => kind === "event").map(step => {
    const { item, name } = step, remark = known.has(item) ? "added here" : "unknown to the model";
    const line = row(known.get(item) ?? { item }, [remark, name], [button("Remove", titleOf(item, known), step)]);
    return Object.assign(line, { className: "added" });
  });
  let note = userOf(state) ? STRANGER : "A visitor has only what you add.";
  if (stored) {
    const all = counted(stored.total, "stored event");
    note = stored.total > events.length ? `The last ${events.length.toLocaleString("en")} of ${all}.` : `${all}.`;
  }
  say("history-note", note);
  fill("history", [...events, ...added].reverse());
}

export function clearLists() {
  for (const id of ["items", "history"]) fill(id, []);
  for (const id of ["list-note", "history-note", "warnings"]) say(id);
}

export function showFound(items, note) {
  say("found-note", note);
  fill("found", items.map(found => itemRow(found, ["cart", "pin", "allow"], !found.eligible && "never listed")));
}

export function showTab(name) {
  document.body.dataset.tab = name;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaPressed = tab.dataset.tab === name;
}
