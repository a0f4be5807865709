// Makes the frame as tall as its mail. Without this script, the frame scrolls.
const frame = document.querySelector("iframe");

function fit() {
  frame.style.height = "";
  frame.style.height = `${frame.contentDocument.documentElement.scrollHeight + 20}px`;
}

frame.addEventListener("load", fit);
addEventListener("load", fit);
addEventListener("resize", fit);
