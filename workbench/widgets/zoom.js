// A plot in an Output widget has no Python callbacks. This passes on a zoom of the one beside it.
export default {
  render({ model, el }) {
    const hooked = new WeakSet();
    const hook = () => {
      const plot = el.parentElement?.querySelector(".js-plotly-plot");
      if (!plot?.on || hooked.has(plot)) return;
      hooked.add(plot);
      plot.on("plotly_relayout", (change) => {
        if (!Object.keys(change).some((key) => key.includes("axis.range"))) return;
        model.send({ rows: plot.layout.yaxis.range, columns: plot.layout.xaxis.range });
      });
    };
    document.addEventListener("pointerover", hook);
    return () => document.removeEventListener("pointerover", hook);
  },
};
