// The page as lines of text, in which what can be clicked or typed into has a number.
(selector) => {
  const lines = [], controls = (window.apprenticeControls = []);
  const tidy = (text) => (text ?? "").replace(/\s+/g, " ").trim();
  const isControl = (node) =>
    node.matches("a[href], button, input, textarea, select, [onclick], [role=button]") ||
    (getComputedStyle(node).cursor === "pointer" && !node.querySelector("*"));

  function visit(node) {
    if (node.nodeType === Node.TEXT_NODE) {
      // Round brackets, so that a page's text cannot pose as a control.
      if (!node.parentElement.closest("label")?.control) lines.push(tidy(node.data).replace(/^\[/, "("));
    } else if (node.nodeType !== Node.ELEMENT_NODE || !node.checkVisibility()) {
      return;
    } else if (isControl(node)) {
      const ticks = ["checkbox", "radio"].includes(node.type);
      const types = node.matches("input, textarea, select") && !ticks && node.type !== "submit";
      const kind = ticks ? node.type : types ? "field" : node.type ? "button" : "link";
      const name = tidy(node.labels?.[0]?.innerText || (types ? node.placeholder : node.innerText || (ticks ? "" : node.value)));
      const options = node.options && `(${[...node.options].map((option) => tidy(option.text)).join(", ")})`;
      const state = node.checked ? "(checked)" : types && JSON.stringify(node.value);
      lines.push([`[${controls.push({ node, name })}]`, kind, name, state, options].filter(Boolean).join(" "));
    } else {
      node.childNodes.forEach(visit);
    }
  }

  visit(document.querySelector(selector));
  return lines.filter(Boolean).join("\n");
}
