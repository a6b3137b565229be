import { act, get, part, poll, session, sparingly } from "./api.js";
import { choice, define, facts, link, section, valueBlock } from "./detail.js";
import { $, badge, button, element, reconcile, toast } from "./dom.js";
import { clock, plural, unix } from "./format.js";
import { picture } from "./frames.js";
import { fillList, opens, showPager, steady } from "./lists.js";
import { onView, view } from "./view.js";

const PAGE = 50;
const FIELDS = ["rule", "outcome", "text", "before", "skip"];
const FEEDBACK = ["like", "dismiss", "dislike"];

const list = $("decision-list");
let aimedAt; // the row that the pointer last moved over

const keyOf = ({ id, time }) => `${id} ${time}`;
const feedbackButton = ({ id, feedback }, kind, send, attributes) =>
  button(kind, (event) => send(event) && act(`decisions/${part(id)}/feedback`, { kind }), {
    "aria-pressed": feedback === kind,
    ...attributes,
  });

/** The page may have shifted under a pointer at rest, as it does when an alert appears. */
function isMeant({ target, pointerType }) {
  if (pointerType !== "mouse" || target.closest("li") === aimedAt?.row) return true;
  toast("Nothing was sent: the list had moved under the pointer.", "warn");
  aimedAt = { row: target.closest("li") };
  return false;
}

list.addEventListener("pointermove", ({ target, screenX, screenY }) => {
  const place = `${screenX} ${screenY}`;
  if (place !== aimedAt?.place) aimedAt = { place, row: target.closest("li") };
});

function row(decision) {
  const { id, rule, key, outcome, reason, message, error } = decision;
  return element(
    "li.decision",
    opens(`decision:${id}`),
    badge(outcome),
    element("span.clip.what", element("b", rule), key && element("code", key), message),
    element("time.dim", clock(unix(decision.time))),
    element(error ? "span.why.bad" : "span.why.dim.clip", error ?? reason),
    element("span.feedback", FEEDBACK.map((kind) => feedbackButton(decision, kind, isMeant, { tabindex: -1 }))),
  );
}

const refresh = poll(1000, async () => {
  const [rule, outcome, text, before, offset] = FIELDS.map(view), began = performance.now();
  const query = { rule, outcome, text: text.trim(), before: before || session.pausedAt, offset, limit: PAGE + 1 };
  const { decisions } = await get("decisions", query);
  const shown = settle(decisions.slice(0, PAGE), FIELDS.map(view).join("\n"));
  fillList(list, shown, keyOf, row);
  showPager($("decision-pager"), ["before", "skip"], shown.map(({ time }) => unix(time)), decisions.length > PAGE);
  $("decisions").hidden = !shown.length && !FIELDS.some(view) && $("decision-rule").length < 2;
  return query.text ? sparingly(began) : undefined;
});
const settle = steady(list, $("decision-news"), keyOf, refresh);
onView(FIELDS, refresh);

export function showRuleNames(rules) {
  const option = (rule) => element("option", { value: rule }, rule || "All rules");
  reconcile($("decision-rule"), [...new Set(["", ...rules, view("rule")])], String, option);
  if ($("decision-rule").value !== view("rule")) $("decision-rule").value = view("rule");
}

function delivery({ task, action, exhausted, outcome }, found) {
  if (!found) return action && outcome !== "acknowledged" && `${action} was not run`;
  const { state, attempt, error, finished, dry_run } = found;
  const tries = attempt > 1 ? `, after ${plural(attempt, "attempt")}` : "";
  const [word, words] = {
    done: dry_run ? ["dry run", "was only logged"] : ["delivered", `succeeded at ${clock(finished)}${tries}`],
    failed: ["failed", `failed for good${tries}`],
    cancelled: ["cancelled", "was cancelled"],
    running: ["running", "is running"],
    null: ["unknown", "has no recorded attempt: it may be waiting its turn"],
  }[state] ?? [error ? "retrying" : state, "has not been delivered yet"];
  return [badge(word), " ", link(`task:${task}`, exhausted ?? action), ` ${words}`, state !== "done" && error && `: ${error}`];
}

function approval({ id, state, by, answered, expires }) {
  if (state === "waiting") return link(`approval:${id}`, `it waits until ${clock(expires)}: answer it`);
  return `${state}${by ? ` by ${by}` : ""} at ${clock(answered ?? expires)}`;
}

const pastCase = ({ id, source, message }) => element("p", link(`decision:${id}`, message || id), ` (${source})`);

define("decision", "Decision", async (id) => {
  const path = `decisions/${part(id)}`;
  const [record, effects] = await Promise.all([get(path), get(`${path}/effects`)]);
  const inputs = Object.entries(record.inputs ?? {});
  const attachment = ({ key, type, value }, index) =>
    element("figure", type ? picture(`${path}/attachments/${index}`, key) : valueBlock(value), element("figcaption.dim", key));
  return [
    element("p.lead", badge(record.outcome), element("span.lines", record.message)),
    facts({
      Rule: [link(`rule:${record.rule}`, record.rule), record.key && ` for ${record.key}`],
      Time: clock(unix(record.time)),
      Because: record.reason,
      Score: `${Number(record.score).toFixed(2)}, from the ${record.system} system`,
      Wording: record.wording,
      Topic: record.topic !== record.rule && record.topic,
      Group: record.group?.join(", "),
      "Held until": record.until && clock(unix(record.until)),
      Approval: record.approval && approval(record.approval),
      Action: delivery(record, effects.delivery),
      Error: !effects.delivery?.error && record.error,
    }),
    inputs.length > 0 && section("It read", facts(Object.fromEntries(inputs.map(([name, value]) => [name, valueBlock(value)])))),
    record.evidence && section("The model was shown", facts(record.evidence)),
    record.cases?.length > 0 && section("Cases that it learned from", record.cases.map(pastCase)),
    effects.attachments.length > 0 && section("Attached", effects.attachments.map(attachment)),
    Object.keys(effects.feedback).length > 0 && section("Feedback",
      FEEDBACK.map((kind) => choice(feedbackButton(record, kind, () => true), effects.feedback[kind]))),
  ];
});
