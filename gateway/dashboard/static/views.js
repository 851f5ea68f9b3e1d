// The views, in the order of the navigation. A caller starts on the first one that its key may open.
// `needs` is the field of GET /me that must be true, and `icon` is a name in icons.js.
import * as chat from "./chat.js";
import * as crashes from "./crashes.js";
import * as gallery from "./gallery.js";
import * as keys from "./keys.js";
import * as models from "./models.js";
import * as overview from "./overview.js";
import * as requests from "./requests.js";

export const VIEWS = [
  { name: "overview", label: "Overview", icon: "chart", needs: "manages", module: overview },
  { name: "models", label: "Models", icon: "box", needs: "manages", module: models },
  { name: "chat", label: "Chat", icon: "chat", module: chat },
  { name: "requests", label: "Requests", icon: "list", needs: "manages", module: requests },
  { name: "gallery", label: "Gallery", icon: "download", needs: "manages", module: gallery },
  { name: "keys", label: "Keys", icon: "users", needs: "manages", module: keys },
  { name: "crashes", label: "Crashes", icon: "warning", needs: "manages", module: crashes },
];
