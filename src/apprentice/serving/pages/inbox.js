import { call, el, find, keepUp, turn } from "./common.js";

const UNDO_SECONDS = 5;
const cards = new Map();
let refreshes = 0;

const part = (title, content) => el("section", el("h3", title), content);
const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function entry({ kind, question, text, shared, similarity }) {
  const facts = similarity && ` ${Math.round(100 * similarity)}% alike, ${shared ? "shared" : "private"}`;
  return el("li", kind === "lesson" ? "Lesson: " : `${question} → `, el("b", text), el("small", facts));
}

// All that the agent saw.
function context({ user, messages, task, recalled, disputed, draft, confidence, acts }) {
  const fields = Object.entries(task).map(([name, value]) => [el("dt", name), el("dd", written(value))]);
  const turns = messages.map(({ role, content, tool_calls }) =>
    turn({ role, text: content, calls: tool_calls?.map((one) => one.function) }),
  );
  return [
    el("p.who", "From ", user ? el("b", user) : "a caller that gave no name"),
    fields.length > 0 && part("Task", el("dl", fields)),
    recalled.length > 0 && part("Recalled from memory", el("ul", recalled.map(entry))),
    part("Conversation", turns),
    confidence != null &&
      part(
        `${acts ? "The agent wants to make this call" : "The agent's draft"}, with a confidence of ${confidence.toFixed(2)}`,
        el("p.draft", draft || "(It wrote nothing.)"),
      ),
    disputed && part("The caller corrects this shared answer", el("ul", entry(disputed))),
    disputed && part("They say that it should be", el("p.who", disputed.proposed)),
  ];
}

function sharing({ user, disputed }, sharesAll) {
  const otherwise = user ? "Otherwise it is remembered for this caller alone." : "Otherwise it is not remembered.";
  const words = sharesAll ? "This server shares every answer." : `They will see the question too. ${otherwise}`;
  return el(
    "label.share",
    el("input", { type: "checkbox", name: "share", checked: sharesAll || !!disputed, disabled: sharesAll }),
    el("span", "Share with other callers", el("small", words)),
  );
}

class Card {
  // What this page last did to it, which holds until the server says otherwise.
  state = "open";

  constructor(question, sharesAll) {
    const { id, time, disputed, draft, acts } = (this.question = question);
    const field = (label, name, required) => el("label", label, el("textarea", { name, required, rows: 2 }));
    const button = (words, onclick) => el("button", words, { type: "button", onclick });
    const decline = { method: "DELETE", body: JSON.stringify({ undo_seconds: UNDO_SECONDS }) };
    this.actions = [
      el("button.primary", "Send answer"),
      draft.trim() && button(acts ? "Approve the call" : "Approve the draft", () => this.answer({ answer: draft })),
      button("Decline", () => this.send("", decline, "declined")),
    ].filter(Boolean);
    this.undo = button("Undo", () => this.send("/reopen", { method: "POST" }, "open"));
    this.after = el("span.after", this.undo, button("Close", () => this.remove()));
    this.problem = el("p.bad", { role: "alert" });
    this.pill = el("span.pill", { role: "status" });
    this.form = el(
      "form",
      field(disputed ? "Your answer to the caller's question" : "Your answer, which the caller gets word for word", "answer", true),
      !disputed && field("Why (optional). The agent draws its lesson from this", "explanation", false),
      sharing(question, sharesAll),
      this.problem,
      el("div.buttons", this.actions, this.after),
    );
    this.form.onsubmit = (event) => {
      event.preventDefault();
      this.answer();
    };
    const title = `${disputed ? "Correction" : "Question"} ${id}`;
    const heading = el("h2", title, this.pill, el("time", new Date(time).toLocaleString()));
    this.node = find("#questions").appendChild(el("article.card", heading, context(question), this.form));
  }

  answer(fields) {
    const given = { ...Object.fromEntries(new FormData(this.form)), share: this.form.elements.share.checked, ...fields };
    this.send("", { method: "POST", body: JSON.stringify(given) }, "answered");
  }

  async send(path, options, state) {
    if (this.isSending) return;
    this.isSending = true;
    try {
      await call(`api/questions/${this.question.id}${path}`, options);
      this.state = state;
      this.problem.textContent = "";
    } catch (error) {
      this.problem.textContent = error.message;
    }
    this.isSending = false;
    await refresh();
  }

  // A declined card keeps its place, and so does one with words in it that were never sent.
  show(question) {
    if (this.isSending) return;
    const isTyped = [...this.form.querySelectorAll("textarea")].some((area) => area.value);
    if (question) this.state = "open";
    else if (this.state === "answered" || (this.state === "open" && !isTyped)) return this.remove();
    const open = question?.disputed ? "Nobody is waiting" : question?.waiting ? "A caller is waiting" : "The caller has left";
    this.pill.textContent = question ? open : this.state === "declined" ? "Declined" : "No longer open";
    this.pill.classList.toggle("good", question?.waiting > 0);
    this.node.classList.toggle("closed", !question);
    for (const action of this.actions) action.disabled = !question;
    this.after.hidden = !!question;
    this.undo.hidden = this.state !== "declined";
  }

  remove() {
    cards.delete(this.question.id);
    this.node.remove();
  }
}

async function showUnreviewed(count) {
  const box = find("#unreviewed");
  if (count && box.hidden) {
    const { entries } = await call("api/unreviewed");
    box.querySelector("ul").replaceChildren(...entries.map((one) => Object.assign(entry(one), { title: `Entry ${one.id}` })));
  }
  box.hidden = !count;
}

// Cards are added and removed but never redrawn, so a half-typed answer survives.
async function refresh() {
  const number = ++refreshes;
  const { models, asks, shares_all, unreviewed, questions } = await call("api/questions");
  if (number < refreshes) return;
  const open = new Map(questions.map((question) => [question.id, question]));
  for (const [id, question] of open) if (!cards.has(id)) cards.set(id, new Card(question, shares_all));
  for (const [id, card] of cards) card.show(open.get(id));
  find("#status").textContent = `Serving ${models.join(" and ")}`;
  find("#none").hidden = questions.length > 0;
  find("#none").textContent = asks
    ? "No open questions. They appear here when the agent asks for advice."
    : "This agent was trained without an expert, so it asks nothing.";
  document.title = `${questions.length ? `(${questions.length}) ` : ""}Inbox · Apprentice`;
  await showUnreviewed(unreviewed);
}

// By the second half of a double click, another card may have moved under the pointer.
addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && event.target.closest("button, .share")) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);

find("#unreviewed button").onclick = () => call("api/unreviewed/share", { method: "POST" }).then(refresh);
keepUp(refresh, 1);
