// Follows the system's theme until the reader picks one. It runs before the first paint, so it is no module.

{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const stored = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null; // storage may be switched off
    }
  };
  let chosen = stored((storage) => storage.getItem("theme"));

  const apply = () => {
    root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  };

  apply();
  system.addEventListener("change", apply);
  addEventListener("click", ({ target }) => {
    if (!target.closest("#theme")) return;
    chosen = root.dataset.theme === "dark" ? "light" : "dark";
    stored((storage) => storage.setItem("theme", chosen));
    apply();
  });
}
