
// Gives a curve's values at the step under the pointer, or the one that the arrow keys reach. It begins at the last.
for (const figure of document.querySelectorAll("[data-readings]")) {
  const { edges, series } = JSON.parse(figure.dataset.readings);
  const steps = [...new Set(series.flatMap(([, , values]) => Object.keys(values).map(Number)))].sort((a, b) => a - b);
  const [plot, rule, output] = [".plot", ".rule", "output"].map((part) => figure.querySelector(part));
  let at;

  const read = (index) => {
    at = Math.max(0, Math.min(steps.length - 1, index));
    const step = steps[at];
    rule.style.left = `${(100 * (step - edges[0])) / (edges[1] - edges[0])}%`;
    const readings = series.filter(([, , values]) => step in values).map(([label, colour, values]) => {
      const value = element("b", values[step] && Math.abs(values[step]) < 0.1 ? values[step].toPrecision(2) : values[step].toFixed(2));
      value.style.color = colour;
      return [series.length > 1 || byId("run") ? ` · ${label} ` : ": ", value];
    });
    output.replaceChildren(`step ${step}`, ...readings.flat());
  };
  const follow = (event) => {
    const box = plot.getBoundingClientRect();
    const pointed = edges[0] + ((event.clientX - box.left) / box.width) * (edges[1] - edges[0]);
    read(steps.reduce((best, step, n) => (Math.abs(step - pointed) < Math.abs(steps[best] - pointed) ? n : best), 0));
  };
  plot.addEventListener("pointermove", follow);
  plot.addEventListener("pointerdown", follow);
  plot.addEventListener("keydown", (event) => read(at + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0)));
  read(steps.length);
}
