// What is wrong with the open page's layout, as a list of texts. Every fold is opened first.
(() => {
  document.querySelectorAll("details").forEach((part) => (part.open = true));
  const faults = [];
  const all = (selector) => [...document.querySelectorAll(selector)].filter((e) => e.getClientRects().length);
  const note = (fault, e) => faults.push(`${fault}: ${e.outerHTML.slice(0, 150)}`);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const e of all("td, th, dd, figure")) {
    if (e.getBoundingClientRect().right > innerWidth && !e.closest(".scroll")) note("off the screen", e);
    if (e.scrollWidth > e.clientWidth + 1 && !e.closest(".confusion")) note("wider than its cell", e);
    if (e.tagName == "DD" && getComputedStyle(e).overflowY != "visible") note("a scroll box", e);
  }
  for (const e of all("a, summary")) {
    const box = e.getBoundingClientRect();
    if (Math.min(box.width, box.height) < 44) note("too small to tap", e);
  }
  for (const cell of all(".classes th, .classes td, .scores th, .scores td")) {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      if (texts.currentNode.parentElement.closest(".long")) continue;
      for (const word of texts.currentNode.data.matchAll(/[A-Za-z0-9.]+/g)) {
        const range = new Range();
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        const lines = new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top));
        if (lines.size > 1) note(`'${word[0]}' is broken`, cell);
      }
    }
  }
  const plural = document.body.innerText.match(/(?<![\d.,])1 (rows|words|entities|groups|samples|answers|classes)\b/);
  if (plural) faults.push(plural[0]);
  document.querySelectorAll(".all-rows").forEach((part) => (part.open = false));
  return faults.slice(0, 5);
})()
