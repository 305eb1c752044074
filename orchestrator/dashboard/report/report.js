// report.html: the run is in the page itself.
import { runPage } from "./run.js";

runPage(document.getElementById("main"))(JSON.parse(document.getElementById("run").textContent));
