// Fetch each new state of the run from the server, by long polling. See http_server.py.

const TIMEOUT_MS = 5000; // A running server answers twice a second.
const RETRY_MS = 1000;

// Call `onState` with each new state, and `onFailure` whenever a request fails. A killed server
// refuses the request, but a frozen server or a cut network only goes silent, so there is a timeout.
// No timer runs between two answers, because a browser delays the timers of a background tab.
export async function followServer(onState, onFailure) {
  let seen = 0;
  for (;;) {
    let state = null;
    try {
      const options = { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
      const response = await fetch(`next?seen=${seen}`, options);
      seen = response.headers.get("State-Number");
      if (!seen) throw new Error(`The answer has no state, and its status is ${response.status}.`);
      if (response.status === 200) state = await response.json();
    } catch {
      seen = 0;
      onFailure();
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    if (state) queueMicrotask(() => onState(state)); // An error in drawing must not end the loop.
  }
}
