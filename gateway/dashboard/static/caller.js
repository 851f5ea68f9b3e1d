// Whose key is in use. A change of key loads the page again, so that nothing of the last key's stays on it.
import { ApiError, get, KEY_ITEM, pause } from "./api.js";

export const NO_KEY = "(none)";
const CHECK_MS = 3000;

// The reply of GET /me, and `hasKey`. `name` is null while the server wants a key.
export const caller = { name: null, hasKey: false };

export const hasStoredKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

async function identify(options) {
  try {
    const me = await get("me", options);
    // A server that is open to everyone takes a wrong key as none.
    return { ...me, hasKey: me.name !== NO_KEY };
  } catch (error) {
    if (error.status !== 401) throw error;
    return { name: null, hasKey: false };
  }
}

export async function useKey(key) {
  if (!(await identify({ key })).hasKey) throw new ApiError("That key was refused.", 401);
  sessionStorage.setItem(KEY_ITEM, key);
  location.reload();
}

export function forgetKey() {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
}

async function check() {
  // A failure here is the view's too, which reports it.
  const now = document.hidden ? null : await identify().catch(() => null);
  if (now && ["id", "name", "admin", "manages"].some((field) => now[field] !== caller[field])) return location.reload();
  Object.assign(caller, now);
  setTimeout(check, CHECK_MS);
}

// Resolves once the caller is known, and from then on notices a key that is revoked.
export async function watchCaller(onProblem) {
  for (;;) {
    try {
      Object.assign(caller, await identify());
      return setTimeout(check, CHECK_MS);
    } catch (error) {
      onProblem(error.message);
      await pause(CHECK_MS);
    }
  }
}
