// The frame: the theme, the connection's state, and which view is shown.
import { server } from "./server/api.js";
import { consolePage } from "./messages/console.js";
import { fleetPage } from "./fleet/fleet.js";
import { judgePage } from "./runs/judge.js";
import { followLoginLink, isLoggedIn, startLogin } from "./login.js";
import { oneRunPage, runsPage } from "./runs/runs.js";
import { guardAgainstStrayPresses } from "./widgets/steady.js";

const $ = (id) => document.getElementById(id);
const VIEWS = { fleet: fleetPage, runs: runsPage, judge: judgePage, console: consolePage };
let leaving = new AbortController();

function leave() {
  leaving.abort();
  leaving = new AbortController();
  for (const open of document.querySelectorAll("dialog")) open.close();
  $("main").replaceChildren();
}

function route() {
  const [, wanted, id] = location.hash.split("/");
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "fleet";
  leave();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  document.title = `${name[0].toUpperCase()}${name.slice(1)} - Fusewright`;
  (name === "runs" && id ? oneRunPage : VIEWS[name])($("main"), leaving.signal, new URLSearchParams(`id=${id?.replaceAll("+", "%2B")}`).get("id"));
}

function announce(text, tone, banner = "") {
  if ($("health").textContent !== text) $("health").textContent = text;
  if ($("lost").textContent !== banner) $("lost").textContent = banner;
  $("health").className = `pill ${tone}`;
  $("lost").hidden = !banner;
  $("main").classList.toggle("stale", Boolean(banner));
}

let trouble = ""; // Why the view could not be updated, though the stream is up.
server.addEventListener("stale", ({ detail }) => (trouble = `This view is not being updated: ${detail}`));
server.addEventListener("fresh", () => (trouble = ""));
server.addEventListener("status", ({ detail }) => announce(detail.healthy ? "Healthy" : "Not healthy", detail.healthy ? "good" : "bad", trouble));
server.addEventListener("lost", ({ detail }) => announce("Connection lost", "bad", `${detail || "The connection to the server is lost"}. Trying again; what you see may be out of date.`));
server.addEventListener("logged in", route);
server.addEventListener("logged out", () => {
  leave();
  announce("Logged out", "");
});

$("skip").onclick = () => $("main").focus();
$("theme").onclick = () => {
  const isDark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
};
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
addEventListener("hashchange", () => {
  followLoginLink();
  if (!isLoggedIn()) return;
  $("main").focus({ preventScroll: true });
  route();
  scrollTo(0, 0);
});
guardAgainstStrayPresses();
startLogin();
