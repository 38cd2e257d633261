// What the widgets share. Each one's module is this file followed by its own.

const INK = "#858b94"; // reads on light and dark themes, so a change of theme needs no redraw
const RULE = "rgba(138, 143, 152, 0.22)";
const ALARM = "#ef4444";
const MOST_SILENCE = 6; // seconds

const page = (globalThis.nbdistPage ??= newPage());

function newPage() {
  const page = { loading: false };
  page.plotly = new Promise((resolve) => (page.provide = resolve));
  return page;
}

// plotly.js comes gzipped from the kernel's own plotly package, once for the whole page.
async function loadPlotly(gzipped) {
  if (page.loading) return;
  page.loading = true;
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = [
    "const module = { exports: {} }, exports = module.exports, define = undefined;\n",
    await new Response(stream).blob(),
    "\nexport default module.exports;",
  ];
  const url = URL.createObjectURL(new Blob(source, { type: "text/javascript" }));
  const theirs = globalThis.Plotly;
  page.provide((await import(url)).default);
  globalThis.Plotly = theirs;
  URL.revokeObjectURL(url);
}

// A module's export. `render` is given the model that holds the state: see PlotWidget in widget.py.
function widget(render) {
  const sourceOf = (view) => view.widget_manager.get_model(view.get("source").replace("IPY_MODEL_", ""));
  return {
    async initialize({ model: view }) {
      for (const model of [view, await sourceOf(view)]) {
        model.on("msg:custom", (message, buffers) => message.plotly && loadPlotly(buffers[0]));
      }
    },
    async render({ model: view, el }) {
      const model = await sourceOf(view);
      el.innerHTML = model.get("frame");
      const { follow, unfollow } = follower(model);
      const unmount = render({ model, el, follow });
      const unwatch = watchKernel(model, el.querySelector('[data-slot="age"]'), follow);
      model.send({ needs_plotly: !page.loading });
      return () => (unfollow(), unwatch(), unmount());
    },
  };
}

// Say so when the kernel's beat stops. Ticks are counted, since a clock runs on while a page is busy.
function watchKernel(model, slot, follow) {
  let silence = 0;
  const show = () => {
    const isLive = model.comm_live && silence < MOST_SILENCE;
    const time = new Date(1000 * model.get("beat")).toLocaleString();
    const html = isLive ? "" : `<b>Not live: the kernel has not updated this since ${time}.</b>`;
    if (slot.innerHTML !== html) slot.innerHTML = html;
  };
  follow("beat", () => ((silence = 0), show()));
  const timer = setInterval(() => (silence++, show()), 1000);
  return () => clearInterval(timer);
}

function escaped(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// JupyterLab takes the key's press for itself, so no form sees it. Its release gets through.
function onEnter(input, action) {
  input.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  input.addEventListener("keyup", (event) => event.key === "Enter" && action());
}

// `follow(name, apply)` calls `apply` with a trait's value, now and whenever it changes.
function follower(model) {
  const listeners = [];
  const follow = (name, apply) => {
    const listener = () => apply(model.get(name));
    model.on(`change:${name}`, listener);
    listeners.push([`change:${name}`, listener]);
    listener();
  };
  return { follow, unfollow: () => listeners.forEach(([event, listener]) => model.off(event, listener)) };
}

// Made anew for each figure, since plotly writes into its layout.
function plainLayout() {
  return {
    font: { color: INK, size: 11, family: "system-ui, Helvetica, Arial, sans-serif" },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "closest",
  };
}

// Keep `canvas` showing the plotly figure that `current` returns, at the canvas's size.
function mountFigure(canvas, current) {
  let Plotly;
  const draw = () => {
    const figure = Plotly && canvas.clientWidth && current();
    if (!figure) return;
    Object.assign(figure.layout, { width: canvas.clientWidth, height: canvas.clientHeight });
    Plotly.react(canvas, figure);
  };
  const resizes = new ResizeObserver(draw);
  resizes.observe(canvas);
  page.plotly.then((loaded) => ((Plotly = loaded), draw()));
  return { draw, unmount: () => (resizes.disconnect(), Plotly?.purge(canvas)) };
}

