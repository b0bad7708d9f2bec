// Saves the pairs of the accepted findings. Each pair is already a line of JSON.
const lines = JSON.parse(document.getElementById("pairs").textContent);
const save = document.getElementById("save");

function chosen() {
  const boxes = document.querySelectorAll(".finding:has([value=accept]:checked) .keep:checked");
  return [...boxes].map((box) => lines[box.dataset.finding][box.dataset.pair]);
}

function count() {
  const pairs = chosen().length;
  save.textContent = `Save ${pairs} ${pairs === 1 ? "pair" : "pairs"}`;
  save.disabled = !pairs;
}

save.addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob(chosen(), { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "accepted-pairs.jsonl" }).click();
});
document.addEventListener("change", count);
window.addEventListener("pageshow", count); // after a reload, when the browser has put the choices back
