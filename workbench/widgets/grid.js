// A square for each case. Text is only ever set as text.
const MARKS = { passed: "", failed: "×", skipped: "–" };

export default {
  render({ model, el }) {
    el.className = "workbench-grid";
    const draw = () => {
      el.replaceChildren();
      let row;
      model.get("cases").forEach(({ group, status, title, index }) => {
        if (row?.dataset.group !== group) {
          const label = el.appendChild(document.createElement("span"));
          label.textContent = group;
          row = el.appendChild(document.createElement("div"));
          row.dataset.group = group;
        }
        const square = row.appendChild(document.createElement("button"));
        square.className = status;
        square.textContent = MARKS[status];
        square.title = title;
        square.setAttribute("aria-label", `${status}: ${title}`);
        square.setAttribute("aria-pressed", index === model.get("selected"));
        square.onclick = () => {
          model.set("selected", index);
          model.save_changes();
        };
      });
    };
    model.on("change:cases", draw);
    model.on("change:selected", draw);
    draw();
  },
};
