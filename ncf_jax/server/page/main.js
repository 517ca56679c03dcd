// Keeps the page in step with its state and with the service. A list is shown only while both still hold.

import * as service from "./service.js";
import { add, readAddress, remove, requestOf, set, stepsOf, userOf, withUser, writeAddress } from "./state.js";
import * as view from "./view.js";

const { $ } = view;
const POLL_MS = 2000, TYPING_MS = 150, DOUBLE_TAP_MS = 400;

let state = readAddress();
const earlier = []; // the states that Undo goes back to
let model = null, known = new Map(), failure = null;
let turn = 0, isBusy = false; // only the latest turn may draw

function commit(next) {
  if (userOf(next) !== userOf(state)) {
    view.clearLists();
    $("history-panel").scrollTop = 0;
  }
  state = next;
  if (state.length) writeAddress(state);
  view.showSettings(state, earlier.length > 0);
  view.showChips(state, known);
}

/** A change of a setting holds even while the service is down. */
function change(next, { canUndo = true } = {}) {
  if (canUndo) earlier.push(state);
  view.say("notice");
  commit(next);
  refresh();
}

/** Asks for the lists of the state that `propose` gives. That state holds only once they have come. */
async function refresh(propose = () => state, unsuccessful = "") {
  const own = ++turn;
  const slow = setTimeout(() => own === turn && view.showStatus("waiting", "Waiting for the service"), 500);
  $("main").ariaBusy = isBusy = true;
  try {
    const served = await service.getModel();
    if (own !== turn) return;
    adopt(served);
    let next = await propose();
    if (userOf(next) === undefined) next = await withRandomUser(next);
    const [stored, list] = await Promise.all([service.getHistory(userOf(next)), service.getList(requestOf(next))]);
    const named = [...list.items, ...stepsOf(next)].flatMap(({ item, because_of }) => [item, because_of]);
    const described = await service.describeItems(named);
    if (own !== turn) return;
    if ([stored ?? list, list].some(({ run }) => run !== served.run)) return refresh(propose, unsuccessful);

    [known, failure] = [described, null];
    if (next !== state) {
      if (userOf(state) !== undefined) earlier.push(state);
      commit(next);
    }
    view.showReady(model);
    view.showChips(state, known);
    view.showList(list, known, userOf(state) && !stored);
    view.showHistory(state, stored, known);
  } catch (error) {
    if (own !== turn) return;
    fail(error);
    // The service would refuse the same request again. Without the proposal it is another request.
    failure.isFinal = error.status === 422 && !unsuccessful;
    if (unsuccessful) view.say("notice", `${unsuccessful} ${error.status === 422 ? error.message : ""}`.trim());
  } finally {
    clearTimeout(slow);
    if (own === turn) $("main").ariaBusy = isBusy = false;
  }
}

function fail(error) {
  failure = error;
  view.clearLists();
  view.showFailure(error);
}

async function withRandomUser(base) {
  const users = await service.drawUsers();
  return withUser(base, users.find(user => user !== userOf(base)) ?? users[0] ?? "");
}

const isNew = served => JSON.stringify(served) !== JSON.stringify(model);

function adopt(served) {
  if (!isNew(served)) return;
  if (model && model.run !== served.run) view.say("notice", `The service switched from ${model.run} to ${served.run}.`);
  else if (model) view.say("notice", `The service has reloaded ${served.run}.`);
  model = served;
  view.showModel(model);
  search();
}

/** Notices a service that has stopped, hung, come back or switched, while nobody touches the page. */
async function poll() {
  if (!isBusy && !document.hidden && failure?.status !== 401) {
    const own = turn;
    try {
      const served = await service.getModel();
      if (own === turn && (isNew(served) || (failure && !failure.isFinal))) refresh();
    } catch (error) {
      if (own === turn) fail(error);
    }
  }
  setTimeout(poll, POLL_MS);
}

async function search() {
  const text = $("search").value.trim();
  let items = [], note = "";
  try {
    if (text) {
      const found = await service.searchItems(text);
      items = found.items;
      if (!items.length) note = "No item has these words.";
      if (found.total > items.length) note = `The first ${items.length} of ${found.total.toLocaleString("en")} items.`;
    }
  } catch (error) {
    note = error.message;
  }
  if (text === $("search").value.trim()) view.showFound(items, note);
}

let lastTap = -Infinity;
$("main").addEventListener("click", event => {
  const { step } = event.target;
  if (!step) return;
  // The second half of a double click would meet whatever has moved under the pointer.
  if (event.detail > 1 || event.timeStamp - lastTap < DOUBLE_TAP_MS) return;
  if (event.pointerType === "touch") lastTap = event.timeStamp;
  if (step.entry) return change(remove(state, step.entry));
  if (isBusy) return;
  view.say("notice");
  if (event.target.closest("#found")) {
    $("search").value = "";
    search();
    view.showTab("list");
  }
  refresh(() => add(state, step.key, step.item), `The click on ${step.title} did not count.`);
});

function onSubmit(id, handle) {
  $(id).onsubmit = event => {
    event.preventDefault();
    view.showTab("list");
    handle();
  };
}

onSubmit("who", () => change(withUser(state, $("user").value.trim())));
onSubmit("where", () => change(add(state, `where.${$("feature").value}`, $("value").value)));
onSubmit("boost", () => change(add(state, `boost.${$("feature").value}`, `${$("value").value}*${$("factor").value}`)));
onSubmit("cap", () => change(add(state, `cap.${$("feature").value}`, $("most").value)));
onSubmit("unlock", () => {
  service.setKey($("key").value.trim());
  $("key").value = "";
  view.say("error");
  refresh();
});

$("draw").onclick = () => {
  view.say("notice");
  refresh(() => withRandomUser(state), "No user was drawn.");
};
$("visitor").onclick = () => change(withUser(state, ""));
$("undo").onclick = () => change(earlier.pop(), { canUndo: false });
$("reset").onclick = () => change(state.filter(([key]) => key === "user"));
for (const id of ["k", "novelty"]) {
  $(id).onchange = () => $(id).reportValidity() && change(set(state, id, $(id).value));
}
for (const id of ["keep_seen", "refit_users"]) {
  $(id).onchange = () => change(set(state, id, $(id).checked ? 1 : null));
}
$("novelty").oninput = () => ($("novelty-shown").value = $("novelty").value);
$("feature").onchange = () => view.showValues(model.features);
$("type").onchange = () => {
  refresh();
  search();
};
let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => view.showTab(tab.dataset.tab);
window.onhashchange = () => change(readAddress());

view.showStatus("waiting", "Connecting");
change(state, { canUndo: false });
poll();
