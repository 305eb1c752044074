// Everything from the server goes in as text, never as markup.
const $ = (selector) => document.querySelector(selector);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function row(...cells) {
  const tr = document.createElement("tr");
  for (const cell of cells) tr.insertCell().append(cell);
  return tr;
}

function announce(text, kind, faults = []) {
  if ($("#health").textContent !== text) $("#health").textContent = text;
  $("#health").className = `pill ${kind}`;
  $("#faults").replaceChildren(...faults.map((fault) => element("li", fault)));
}

function notes(agent) {
  return [
    agent.draining && "draining",
    ...agent.offers.map((offer) => `${offer.dsl} on ${offer.machine.name} (${offer.machine.target})`),
    agent.last_error && `last error: ${agent.last_error}`,
    agent.retry_in_s && `next try in ${Math.ceil(agent.retry_in_s)} s`,
  ].filter(Boolean).join("; ");
}

function show(status) {
  announce(status.healthy ? "Healthy" : "Not healthy", status.healthy ? "healthy" : "error", status.faults);
  $("#counts").textContent = `Runs in progress: ${status.runs_in_progress}. Dead letters: ${status.dead_letters}.`;
  $("#replicas").replaceChildren(...status.agents.map((agent) => row(
    agent.id,
    element("span", agent.state, `pill ${agent.state}`),
    agent.activity,
    agent.heartbeat_age_s === null ? "none" : `${agent.heartbeat_age_s.toFixed(1)} s ago`,
    agent.handled,
    agent.restarts,
    notes(agent),
  )));
  $("#deployments").replaceChildren(...status.deployments.map(({ spec, ready, desired, backlog }) => {
    const { min, max } = spec.replicas;
    return row(spec.name, `${ready} of ${desired}`, min === max ? min : `${min} to ${max}`, backlog);
  }));
}

async function refresh() {
  const fromLink = new URLSearchParams(location.hash.slice(1)).get("token");
  if (fromLink) {
    sessionStorage.token = fromLink;
    history.replaceState(null, "", location.pathname);
  }
  try {
    const headers = { Authorization: `Bearer ${sessionStorage.token ?? ""}` };
    const response = await fetch("api/status", { headers, signal: AbortSignal.timeout(5000) });
    const body = await response.json();
    $("#login").hidden = response.status !== 401;
    $("main").hidden = response.status === 401;
    $("main").classList.toggle("stale", !response.ok);
    if (response.ok) show(body);
    else if (response.status === 401) announce(sessionStorage.token ? "Wrong token" : "Logged out", "");
    else announce("Not healthy", "error", [body.error.message]);
  } catch {
    $("main").classList.add("stale");
    announce("Connection lost", "error");
  }
  setTimeout(refresh, 1000);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("#token").value.trim();
});
refresh();
