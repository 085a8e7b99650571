// A subject's name, wherever it is listed. Pressing it opens the subject.

import {announce, button} from "./dom.js";

export const subjectLink = who =>
  button(who || "(empty)", () => announce("chosen", who), "link");
