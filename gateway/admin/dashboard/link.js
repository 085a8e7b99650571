// A subject's name, wherever it is listed. Pressing it opens the subject.

import {button} from "./dom.js";

export const subjectLink = who =>
  button(who || "(empty)", () => document.dispatchEvent(new CustomEvent("chosen", {detail: who})), "link");
