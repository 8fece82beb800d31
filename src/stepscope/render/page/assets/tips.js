// Shows the `data-tip` of whatever is pointed at. A classic script, since reports hold it inline.
{
  const tip = document.createElement("div");
  tip.className = "tip";
  addEventListener("pointermove", ({ target, clientX, clientY }) => {
    const text = target instanceof Element && target.closest("[data-tip]")?.getAttribute("data-tip");
    if (!text) return tip.remove();
    tip.textContent = text;
    tip.style.left = "0";
    document.body.append(tip);
    const below = clientY + 16;
    tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${below + tip.offsetHeight > innerHeight ? clientY - tip.offsetHeight - 8 : below}px`;
  });
  addEventListener("scroll", () => tip.remove(), true);
}
