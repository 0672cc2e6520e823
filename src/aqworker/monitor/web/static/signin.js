// Asking for the token.

import { forgetToken, get, setToken } from "./api.js";
import { h } from "./dom.js";

const WRONG = "That token is wrong.";

/** The form. It is made once and not drawn again, so it keeps what is typed into it. */
export function signInForm(reason, onSignedIn) {
  const refusal = h("p.refusal", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    refusal.textContent = "";
    try {
      if (!setToken(new FormData(event.target).get("token"))) throw new Error(WRONG);
      onSignedIn(await get("status"));
    } catch (error) {
      forgetToken();
      refusal.textContent = error.status === 401 ? WRONG : error.message;
    }
  };
  return h("form.card.sign-in", { onsubmit, "data-key": "sign-in" },
    h("div.brand", h("img", { src: "icon.svg", alt: "" }), h("b", "aqworker")),
    reason && h("p.muted", reason),
    h("label", "Token", h("input", { name: "token", type: "password", required: true })),
    refusal,
    h("button.primary", "Sign in"));
}
