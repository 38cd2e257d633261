// The kernel renders the HTML of a search. This file draws its chart and reports clicks.

const ACTIVE = "#3b82f6";

const SERIES = [
  { name: "fits", outcomes: ["ok"], mode: "lines+markers", color: "#16a34a", symbol: "circle" },
  { name: "out of memory", outcomes: ["oom"], mode: "markers", color: ALARM, symbol: "x" },
  { name: "other failure", outcomes: ["failed", "hung"], mode: "markers", color: "#d97706", symbol: "diamond" },
];

function trace(chart, { name, outcomes, mode, color, symbol }) {
  const trials = chart.trials.filter((trial) => outcomes.includes(trial.outcome));
  return {
    name,
    mode,
    x: trials.map((trial) => trial.value),
    y: trials.map((trial) => trial.peak),
    text: trials.map((trial) => escaped(trial.text)),
    marker: { color, symbol, size: 9 },
    line: { color, width: 1.5 },
    hovertemplate: "%{text}<extra></extra>",
    cliponaxis: false,
  };
}

// Once a value has run out, the rest of the range is of no interest.
function shownValues({ range: [low, high], trials, trying }) {
  const ranOut = trials.some((trial) => trial.outcome === "oom");
  const last = ranOut ? Math.max(trying ?? low, ...trials.map((trial) => trial.value)) : high;
  const margin = Math.max(0.5, 0.05 * (last - low));
  return [low - margin, last + margin];
}

function figure(chart) {
  const [from, to] = chart.bracket;
  const upright = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  const shapes = [
    { ...upright, name: "bracket", type: "rect", x0: from, x1: to, fillcolor: ACTIVE, opacity: 0.13, line: { width: 0 } },
    ...chart.limits.map(({ at }) => (
      { name: "limit", type: "line", xref: "paper", x0: 0, x1: 1, y0: at, y1: at, layer: "below",
        line: { color: ALARM, width: 1.5, dash: "6px,3px" } }
    )),
  ];
  if (chart.trying) {
    shapes.push({ ...upright, type: "line", x0: chart.trying, x1: chart.trying, line: { color: ACTIVE, width: 1.5, dash: "2px,3px" } });
  }
  const shown = shownValues(chart);
  const layout = {
    ...plainLayout(),
    margin: { l: 64, r: 8, t: 22, b: 38 },
    xaxis: {
      title: { text: escaped(chart.name), standoff: 4 },
      range: shown,
      dtick: shown[1] - shown[0] < 12 ? 1 : undefined,
      showgrid: false,
      zeroline: false,
    },
    yaxis: {
      range: [0, chart.top ?? 1],
      showticklabels: chart.top !== null,
      ticksuffix: ` ${chart.unit} `,
      nticks: 6,
      gridcolor: RULE,
      zerolinecolor: RULE,
    },
    shapes,
    annotations: chart.limits.map(({ at, text }) => (
      { text, xref: "paper", x: 0, y: at, xanchor: "left", yanchor: "bottom", showarrow: false, font: { color: ALARM } }
    )),
  };
  return { data: SERIES.map((series) => trace(chart, series)), layout, config: { displayModeBar: false } };
}

function mountControls(model, root, follow) {
  const input = root.querySelector("input");
  const buttons = root.querySelectorAll('[data-slot="controls"] button');
  follow("controls", ({ enabled, hint }) => {
    for (const button of buttons) button.disabled = !enabled.includes(button.dataset.search);
    input.disabled = !enabled.includes("try");
    root.querySelector('[data-slot="hint"]').textContent = hint;
  });
  const send = (action, value) => model.send({ action, value: value === "" ? "" : Number(value) });
  root.addEventListener("click", (event) => {
    const { search, value } = event.target.closest("button")?.dataset ?? {};
    if (search && event.detail <= 1) send(search, value ?? input.value); // not a double click's second
  });
  onEnter(input, () => send("try", input.value));
}

function render({ model, el, follow }) {
  const slot = (name) => el.querySelector(`[data-slot="${name}"]`);

  for (const name of ["heading", "problem", "findings", "trials", "opened", "notices"]) {
    follow(name, (html) => (slot(name).innerHTML = html));
  }
  mountControls(model, el.firstElementChild, follow);
  const chart = mountFigure(el.querySelector(".canvas"), () => model.get("chart") && figure(model.get("chart")));
  follow("chart", chart.draw);
  return chart.unmount;
}

export default widget(render);
