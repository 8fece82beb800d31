// A classic script in the head, so that the first paint already has the chosen theme.
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const stored = () => {
    try {
      return localStorage.getItem("stepscope-theme");
    } catch {
      return null; // storage may be forbidden, as for a file in a sandbox
    }
  };
  /** @param {string | null} chosen */
  const apply = (chosen) => {
    root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  };
  apply(stored());
  system.addEventListener("change", () => apply(stored()));
  addEventListener("click", ({ target }) => {
    if (!(target instanceof Element && target.closest("#theme"))) return;
    const chosen = root.dataset.theme === "dark" ? "light" : "dark";
    apply(chosen);
    try {
      localStorage.setItem("stepscope-theme", chosen);
    } catch {
      // It then holds for this page only.
    }
  });
}
