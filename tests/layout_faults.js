// Each text that lies off the screen, is cut off, is tiny, or has less contrast than WCAG AA asks for.
() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const around = (element) => (element ? [...around(element.parentElement), element] : []);

  function luminance(colours) {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  function fault(text) {
    const element = text.parentElement;
    const style = getComputedStyle(element);
    const behind = around(element).map((one) => getComputedStyle(one).backgroundColor);
    const [dark, light] = [luminance(behind), luminance([...behind, style.color])].sort((a, b) => a - b);
    if ((light + 0.05) / (dark + 0.05) < 4.5) return "too faint";
    if (parseFloat(style.fontSize) < 11) return "too small";
    // A bar shows as much of its name as fits, until it is tapped.
    if (element.closest(".bar")) return null;
    const range = document.createRange();
    range.selectNodeContents(text);
    const { left, right } = range.getBoundingClientRect();
    const clips = around(element).filter((one) => getComputedStyle(one).overflowX !== "visible");
    const edge = Math.min(innerWidth, ...clips.map((one) => one.getBoundingClientRect().right));
    return left < 0 || right > edge + 1 ? "cut off" : null;
  }

  for (const details of document.querySelectorAll("details")) details.open = true;
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const faults = [];
  while (walker.nextNode()) {
    const text = walker.currentNode;
    const found = text.data.trim() && text.parentElement.checkVisibility() && fault(text);
    if (found) faults.push(`${found}: ${text.data.trim()}`);
  }
  return faults;
};
