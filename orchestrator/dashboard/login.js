// Logging in and out. A token is stored once the server has accepted it, and then serves every tab.
import { credentials, server, tell } from "./server/api.js";
import { listen } from "./server/live.js";
import { shared } from "./widgets/storage.js";

const $ = (id) => document.getElementById(id);
const stored = shared("token");
let [listening, isIn] = [new AbortController(), false];

export const isLoggedIn = () => isIn;

function logIn(token) {
  credentials.token = token.replace(/[^ -~]/g, "").trim();
  listening.abort();
  listening = new AbortController();
  listen(listening.signal);
}

function showForm(complaint) {
  listening.abort();
  isIn = false;
  tell("logged out");
  $("refused").textContent = complaint;
  [$("login").hidden, $("main").hidden, $("log-out").hidden] = [false, true, true];
  $("token").focus();
  $("token").select();
}

// Takes the token out of a login link's address. Returns whether this is one.
export function followLoginLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname);
  logIn(token || (stored.get() ?? ""));
  return true;
}

export function startLogin() {
  server.addEventListener("admitted", () => {
    if (stored.get() !== credentials.token) stored.set(credentials.token);
    if (isIn) return;
    const wasAsked = !$("login").hidden;
    [isIn, $("token").value, $("login").hidden, $("main").hidden, $("log-out").hidden] = [true, "", true, false, false];
    tell("logged in");
    if (wasAsked) $("main").focus();
  });
  server.addEventListener("refused", () => {
    const known = stored.get();
    if (known && known !== credentials.token) return logIn(known); // An old link does not undo a good login.
    stored.set(null);
    showForm(known ? "The stack no longer accepts the token that was stored." : credentials.token && "That token is wrong.");
  });
  addEventListener("storage", ({ key }) => {
    if (key !== "token") return;
    const token = stored.get();
    if (!token && isIn) showForm("");
    else if (token && (!isIn || token !== credentials.token)) logIn(token);
  });
  $("login").onsubmit = (event) => {
    event.preventDefault();
    const given = $("token").value;
    logIn(new URLSearchParams(given.split("#")[1]).get("token") ?? given);
  };
  $("log-out").onclick = () => {
    stored.set(null);
    showForm("");
  };
  if (!followLoginLink()) logIn(stored.get() ?? "");
}
