import { call, el, find, keepUp, turn } from "./common.js";

const cards = new Map();

function card({ id, time, messages }) {
  const problem = el("p.bad", { role: "alert" });
  const settle = (options) =>
    call(`api/questions/${id}`, options).then(refresh, (e) => (problem.textContent = e.message));
  const field = (label, name, required) =>
    el("label", label, el("textarea", { name, required, rows: 2 }));
  const form = el(
    "form",
    field("Your answer, which the caller gets word for word", "answer", true),
    field("Why (optional). The agent draws its lesson from this", "explanation", false),
    problem,
    el(
      "div.buttons",
      el("button.primary", "Send answer"),
      el("button", "Decline", { type: "button", onclick: () => settle({ method: "DELETE" }) }),
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    settle({ method: "POST", body: JSON.stringify(Object.fromEntries(new FormData(form))) });
  };
  const turns = messages.map(({ role, content, tool_calls }) =>
    turn({ role, text: content, calls: tool_calls?.map((one) => one.function) }),
  );
  const title = el("h2", `Question ${id}`, el("span.pill"), el("time", new Date(time).toLocaleString()));
  return el("article.card", title, turns, form);
}

// Cards are added and removed but never redrawn, so a half-typed answer survives.
async function refresh() {
  const { models, asks, questions } = await call("api/questions");
  for (const question of questions) {
    if (!cards.has(question.id)) cards.set(question.id, find("#questions").appendChild(card(question)));
    const pill = cards.get(question.id).querySelector(".pill");
    pill.textContent = question.waiting ? "A caller is waiting" : "The caller has left";
    pill.classList.toggle("good", question.waiting > 0);
  }
  for (const [id, node] of cards) {
    if (!questions.some((question) => question.id === id)) cards.delete(id), node.remove();
  }
  find("#status").textContent = `Serving ${models.join(" and ")}`;
  find("#none").hidden = questions.length > 0;
  find("#none").textContent = asks
    ? "No open questions. They appear here when the agent asks for advice."
    : "This agent was trained without an expert, so it asks nothing.";
  document.title = `${questions.length ? `(${questions.length}) ` : ""}Inbox · Apprentice`;
}

keepUp(refresh, 1);
