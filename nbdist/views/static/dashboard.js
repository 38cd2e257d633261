// The kernel renders the HTML and sends the parts that changed. This file puts them in place,
// draws the plot and reports clicks.

// Replace a part without closing what the user opened or moving what they scrolled to.
function patch(slot, html) {
  const opened = [...slot.querySelectorAll("details[open] > summary")].map((s) => s.textContent);
  const scrolled = [...slot.querySelectorAll("pre")].map((pre) =>
    pre.scrollTop + pre.clientHeight < pre.scrollHeight - 4 ? pre.scrollTop : null,
  );
  slot.innerHTML = html;
  for (const summary of slot.querySelectorAll("summary")) {
    summary.parentElement.open ||= opened.includes(summary.textContent);
  }
  slot.querySelectorAll(".excerpt pre").forEach((pre, index) => {
    pre.scrollTop = scrolled[index] ?? pre.scrollHeight;
  });
}

function figure(plot) {
  const data = plot.lines.map((line) => ({
    x: plot.x,
    y: line.y,
    name: line.name,
    mode: plot.x.length > 1 ? "lines" : "markers",
    cliponaxis: false,
    line: { color: line.colour, width: line.width, dash: line.dash.replace(/\d+/g, "$&px") || "solid" },
    fill: line.fills ? "tonexty" : "none",
    connectgaps: plot.steps.length > 0,
    customdata: plot.steps,
    hovertemplate: `${line.name}: %{y} ${plot.unit}${plot.steps.length ? " at step %{customdata}" : ""}<extra></extra>`,
  }));
  const marks = plot.marks.map(({ at, text }) => ({
    shape: { x0: at, x1: at, y0: 0, y1: 1, yref: "paper", line: { color: INK, width: 0.7, dash: "2px,3px" } },
    note: { x: at, y: 0.01, yref: "paper", text: escaped(text), textangle: -90, xanchor: "right" },
  }));
  const limits = plot.limits.map(({ at, text }) => ({
    shape: { x0: 0, x1: 1, y0: at, y1: at, line: { color: ALARM, width: 1.5, dash: "6px,3px" } },
    note: { x: 0, y: at, text, xanchor: "left", font: { color: ALARM } },
  }));
  const layout = {
    ...plainLayout(),
    margin: { l: 60, r: 6, t: 22, b: 24 },
    uirevision: plot.title,
    xaxis: {
      range: [0, 1],
      showgrid: false,
      zeroline: false,
      ticks: "outside",
      tickcolor: RULE,
      tickvals: plot.ticks.map((tick) => tick.at),
      ticktext: plot.ticks.map((tick) => tick.text),
    },
    yaxis: { range: [plot.bottom, plot.top], exponentformat: "e", ticksuffix: ` ${plot.unit} `, nticks: 5, gridcolor: RULE, zerolinecolor: RULE },
    shapes: [...marks, ...limits].map(({ shape }) => ({ type: "line", layer: "below", ...shape })),
    annotations: [...marks, ...limits].map(({ note }) => ({ showarrow: false, yanchor: "bottom", ...note })),
  };
  return { data, layout, config: { displayModeBar: false } };
}

function mountPlot(model, slot, follow) {
  const [caption, canvas] = slot.children;
  const { draw, unmount } = mountFigure(canvas, () => model.get("plot") && figure(model.get("plot")));
  follow("plot", (plot) => {
    slot.style.visibility = plot ? "" : "hidden";
    if (plot) caption.textContent = plot.title;
    draw();
  });
  return unmount;
}

function mountBisect(model, form, follow) {
  follow("controls", ({ enabled }) => (form.querySelector("button").disabled = !enabled.includes("restart")));
  onEnter(form.querySelector("input"), () => form.querySelector("button").click());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const client = model.widget_manager.kernel?.clientId;
    model.send({ bisect: form.querySelector("input").value, pause: model.get("controls").pause, client });
  });
}

function mountButtons(model, root, follow) {
  const buttons = root.querySelectorAll("button[data-action]");
  follow("controls", ({ enabled, hint }) => {
    for (const button of buttons) button.disabled = !enabled.includes(button.dataset.action);
    root.querySelector('[data-slot="hint"]').textContent = hint;
  });
  for (const button of buttons) {
    button.addEventListener("click", (event) => {
      if (event.detail > 1) return; // the second half of a double click
      model.send({ action: button.dataset.action, pause: model.get("controls").pause });
    });
  }
  for (const button of root.querySelectorAll(".inquiry")) {
    const drawer = button.closest("details");
    drawer.addEventListener("toggle", () => drawer.open && button.click());
  }
}

// The page filters what it has at once. The kernel, when it is free, searches further back.
function mountOutput(model, root, follow) {
  const slot = root.querySelector('[data-slot="output"]');
  const [rank, text] = root.querySelectorAll(".filters input");
  const show = () => {
    if (!slot.closest("details").open) return;
    const content = document.createElement("div");
    content.innerHTML = model.get("output");
    const wanted = text.value.toLowerCase();
    for (const excerpt of content.querySelectorAll(".excerpt")) {
      const pre = excerpt.querySelector("pre");
      const lines = (pre?.textContent ?? "").split("\n").filter((line) => line.toLowerCase().includes(wanted));
      pre?.replaceChildren(lines.join("\n"));
      const otherRank = rank.value && !excerpt.dataset.ranks.split(" ").includes(rank.value);
      if (otherRank || !lines.length) excerpt.remove();
    }
    patch(slot, content.innerHTML || '<p class="faint excerpt">No lines to show.</p>');
  };
  for (const input of [rank, text]) {
    input.addEventListener("input", () => {
      model.set("filter", { rank: rank.value, text: text.value });
      model.save_changes();
    });
  }
  follow("filter", (filter) => {
    if (rank.value !== filter.rank) rank.value = filter.rank;
    if (text.value !== filter.text) text.value = filter.text;
    show();
  });
  slot.closest("details").addEventListener("toggle", show);
  follow("output", show);
}

function render({ model, el, follow }) {
  const slot = (name) => el.querySelector(`[data-slot="${name}"]`);

  for (const name of model.get("parts")) follow(name, (html) => patch(slot(name), html));
  mountButtons(model, el, follow);
  mountOutput(model, el, follow);
  mountSource(model, el.querySelector("details.source"), follow);
  mountBisect(model, el.querySelector("form.bisect"), follow);
  const unmountPlot = mountPlot(model, slot("plot"), follow);
  const unmountCurves = mountCurves(model, slot("curves"), follow);
  return () => (unmountPlot(), unmountCurves());
}

export default widget(render);
