// The Training pane's plot, which shows one of the curves that the kernel sends.

function mountCurves(model, slot, follow) {
  const [menu, canvas] = slot.children;
  const chosen = () => model.get("curves")[Math.max(0, menu.selectedIndex)];
  const { draw, unmount } = mountFigure(canvas, () => chosen() && figure(chosen()));
  follow("curves", (plots) => {
    slot.closest(".timeline").hidden = !plots.length;
    const titles = plots.map((plot) => plot.title);
    if (titles.join() !== [...menu.options].map((option) => option.text).join()) {
      const index = Math.max(0, menu.selectedIndex);
      menu.replaceChildren(...titles.map((title, at) => new Option(title, "", false, at === index)));
    }
    draw();
  });
  menu.addEventListener("change", draw);
  return unmount;
}
