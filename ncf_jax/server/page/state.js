// What the page shows is a list of [key, value] entries, all text. The address holds it after the "#", which
// no server sees: #user=u17&where.category=Tea&boost.brand=Alderby*3&event.view=i3&pin=i8

const SETTINGS = ["user", "k", "novelty", "keep_seen", "refit_users"];
const ITEM_LISTS = ["cart", "pin", "allow", "exclude"];
const BY_FEATURE = ["where", "boost", "cap"];

export const readAddress = () => [...new URLSearchParams(location.hash.slice(1))];
export const writeAddress = state => history.replaceState(null, "", `#${new URLSearchParams(state)}`);

export const get = (state, key) => state.find(([other]) => other === key)?.[1];
export const userOf = state => get(state, "user")?.trim();
export const remove = (state, entry) => state.filter(other => other !== entry);

/** With this value for a setting, or without the setting if the value is null. */
export function set(state, key, value) {
  const others = state.filter(([other]) => other !== key);
  return value === null ? others : [[key, String(value)], ...others];
}

/** Events may repeat. Any other step replaces an earlier one about the same thing. */
export function add(state, key, value) {
  const subject = entry => {
    const { kind, name, value } = parse(entry);
    return JSON.stringify([kind, name, kind === "cap" || value]);
  };
  const entry = [key, value];
  return [...state.filter(other => parse(entry).kind === "event" || subject(other) !== subject(entry)), entry];
}

/** The rules stay for another user. The events and the cart do not. */
export const withUser = (state, user) =>
  set(state.filter(entry => !["event", "cart"].includes(parse(entry).kind)), "user", user);

/** The events, items and rules that were added, in order. */
export const stepsOf = state =>
  state.map(parse).filter(({ kind }) => ["event", ...ITEM_LISTS, ...BY_FEATURE].includes(kind));

/** `name` is a feature or the type of an event. */
function parse(entry) {
  const [key, value] = entry;
  const [kind, ...rest] = key.split(".");
  const step = { entry, kind, name: rest.join("."), value };
  if (kind === "boost") {
    const parts = value.split("*");
    return { ...step, factor: Number(parts.pop()), value: parts.join("*") };
  }
  return SETTINGS.includes(kind) || BY_FEATURE.includes(kind) ? step : { ...step, item: value };
}

/** The body for POST /v1/recommendations. */
export function requestOf(state) {
  const dictionary = () => Object.create(null); // since a feature may be called "constructor"
  const request = {
    user: userOf(state) || null,
    k: Number(get(state, "k") ?? 10),
    novelty: Number(get(state, "novelty") ?? 0),
    keep_seen: get(state, "keep_seen") === "1",
    refit_users: get(state, "refit_users") === "1",
    explain: true,
    history: [],
    where: dictionary(),
    boost: dictionary(),
    cap: dictionary(),
  };
  for (const { kind, name, value, factor, item } of stepsOf(state)) {
    if (kind === "event") request.history.push({ item, event: name || null });
    else if (kind === "where") (request.where[name] ??= []).push(value);
    else if (kind === "boost") (request.boost[name] ??= dictionary())[value] = factor;
    else if (kind === "cap") request.cap[name] = Number(value);
    else (request[kind] ??= []).push(item);
  }
  return request;
}
