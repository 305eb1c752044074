// The frame: logging in, the theme, the connection's state, and which view is shown.
import { listen, server } from "./api.js";
import { consolePage } from "./console.js";
import { fleetPage } from "./fleet.js";
import { oneRunPage, runsPage } from "./runs.js";

const $ = (id) => document.getElementById(id);
const VIEWS = { fleet: fleetPage, runs: runsPage, console: consolePage };
let [leaving, isListening] = [new AbortController(), false];

function route() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    history.replaceState(null, "", location.pathname);
    logIn(token);
    return;
  }
  if (!isListening) return;
  const [, wanted, id] = location.hash.split("/");
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "fleet";
  leaving.abort();
  leaving = new AbortController();
  $("main").replaceChildren();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  for (const open of document.querySelectorAll("dialog")) open.close();
  document.title = `${name[0].toUpperCase()}${name.slice(1)} - Fusewright`;
  (name === "runs" && id ? oneRunPage : VIEWS[name])($("main"), leaving.signal, new URLSearchParams(`id=${id?.replaceAll("+", "%2B")}`).get("id"));
}

function logIn(token) {
  sessionStorage.token = token.replace(/[^ -~]/g, "").trim();
  [$("login").hidden, $("main").hidden] = [true, false];
  if (!isListening) listen();
  isListening = true;
  route();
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
server.addEventListener("refused", () => {
  $("refused").textContent = sessionStorage.token ? "That token is wrong." : "";
  [isListening, $("login").hidden, $("main").hidden] = [false, false, true];
  leaving.abort();
  announce("Logged out", "");
  $("token").focus();
});

$("login").onsubmit = (event) => {
  event.preventDefault();
  const given = $("token").value;
  logIn(new URLSearchParams(given.split("#")[1]).get("token") ?? given);
};
$("skip").onclick = () => $("main").focus();
$("theme").onclick = () => {
  const isDark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
};
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
addEventListener("hashchange", () => {
  route();
  $("main").focus({ preventScroll: true });
  scrollTo(0, 0);
});
if (location.hash.includes("token=")) route();
else logIn(sessionStorage.token ?? "");
