let timer;

export function toast(message) {
  const box = document.getElementById("toast");
  box.textContent = message;
  // Shown anew each time, so that it stands above a dialog that was opened since.
  box.hidePopover();
  box.showPopover();
  clearTimeout(timer);
  timer = setTimeout(() => box.hidePopover(), 5000);
}
