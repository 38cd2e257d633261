// The Source pane. The kernel sends a file's lines once, and then only what to mark in them.

function mountSource(model, pane, follow) {
  const part = (name) => pane.querySelector(`[data-part="${name}"]`);
  const listing = part("listing");
  const send = (message) => model.send({ source: message });
  const row = (line) => listing.children[line - 1];
  const shown = {};
  let reveals = 0;
  let centred;

  const setHtml = (name, html) => {
    if (shown[name] !== html) part(name).innerHTML = shown[name] = html;
  };
  const annotate = (key, texts, target) => {
    for (const marked of listing.querySelectorAll(`[data-${key}]`)) {
      delete marked.dataset[key];
      target?.(marked).removeAttribute("title");
    }
    for (const [line, text] of Object.entries(texts)) {
      if (!row(line)) continue;
      row(line).dataset[key] = text;
      target?.(row(line)).setAttribute("title", text);
    }
  };
  // Only when the ranks have moved, and their line is not in view.
  const centre = (source) => {
    const [line, place] = [row(source.line), `${source.file}:${source.line}`];
    if (!line || !listing.clientHeight || place === centred) return;
    centred = place;
    const top = line.offsetTop - listing.scrollTop;
    const margin = 2 * line.offsetHeight;
    if (top < margin || top > listing.clientHeight - 2 * margin) {
      listing.scrollTop = line.offsetTop - listing.clientHeight / 2;
    }
  };
  const draw = () => {
    const source = model.get("source_pane");
    if (source.file === undefined) return;
    if (source.reveals > reveals) pane.open = true;
    else if (pane.open && !source.open) send({ open: true }); // another view of it was closed
    reveals = source.reveals;
    setHtml("listing", model.get("listing"));
    if (shown.stack !== source.stack) {
      setHtml("stack", source.stack);
      const chosen = part("stack").querySelector("[aria-current]");
      if (chosen) part("stack").scrollTop = chosen.offsetTop - part("stack").clientHeight / 2;
    }
    setHtml("variables", source.variables);
    part("file").textContent = source.file.split("/").pop();
    part("file").title = source.file;
    part("problem").textContent = source.problem;
    part("others").textContent = source.others.join(" · ");
    pane.classList.toggle("stale", source.stale);
    annotate("ranks", source.marks);
    annotate("breakpoint", source.breaks, (line) => line.firstChild);
    centre(source);
  };

  pane.addEventListener("toggle", () => (pane.open ? draw() : send({ open: false })));
  listing.addEventListener("click", ({ target }) => {
    if (!target.matches(".gutter")) return;
    send({ toggle: Number(target.parentElement.dataset.line), file: model.get("source_pane").file });
  });
  part("stack").addEventListener("click", ({ target }) => {
    const link = target.closest("[data-frame]");
    if (link) send({ rank: Number(link.dataset.rank), frame: Number(link.dataset.frame) });
  });
  follow("listing", draw);
  follow("source_pane", draw);
}
