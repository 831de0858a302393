// Keeps the dashboard current. The server renders everything; this only swaps the parts that changed.
"use strict";
{
  const PAUSE = 2000;
  const TIMEOUT = 15000;
  const live = document.getElementById("cg-live");
  const pulse = document.getElementById("cg-pulse");

  // A button must not turn into another row's just as it is about to be pressed.
  const inUse = (part) => part.querySelector(".cg-buttons:hover, a:hover, :focus-visible");

  function show(html) {
    const fresh = new DOMParser().parseFromString(html, "text/html");
    let held = false;
    for (const part of live.querySelectorAll("[data-part]")) {
      const next = fresh.querySelector(`[data-part="${part.dataset.part}"]`);
      // While Redis is away, the last charts say more than none.
      if ("unknown" in next.dataset && part.querySelector("svg")) part.classList.add("cg-outdated");
      else if (inUse(part)) held = true;
      else if (!part.isEqualNode(next)) part.replaceWith(next);
    }
    tell("live", held ? "Live, but for the part in use" : "Live");
  }

  function tell(state, text) {
    pulse.dataset.state = state;
    if (pulse.textContent !== text) pulse.textContent = text;
  }

  async function refresh() {
    try {
      if (!document.hidden) {
        const response = await fetch(live.dataset.url, { redirect: "manual", signal: AbortSignal.timeout(TIMEOUT) });
        if (response.ok) show(await response.text());
        else if (response.type === "opaqueredirect") tell("lost", "Not updating: log in again");
        else tell("lost", `Not updating: the server said ${response.status}`);
      }
    } catch {
      tell("lost", "Not updating: the server does not answer");
    }
    setTimeout(refresh, PAUSE);
  }

  live.addEventListener("click", (event) => {
    const question = event.target.dataset.confirm;
    if (question && !confirm(question)) event.preventDefault();
  });
  tell("live", "Live");
  setTimeout(refresh, PAUSE);
}
