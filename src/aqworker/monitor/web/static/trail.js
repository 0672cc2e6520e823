// Paging through a list that the server reads in one direction. The tab remembers the way back.

import { pager } from "./parts.js";

const TRAIL = `aqworker-pages:${location.pathname}`;
const LONGEST_TRAIL = 200;

/** For each page's cursor, that of the page before it. */
const trail = () => new Map(JSON.parse(sessionStorage.getItem(TRAIL)));

function remember(cursor, previous) {
  sessionStorage.setItem(TRAIL, JSON.stringify([...trail().set(cursor, previous)].slice(-LONGEST_TRAIL)));
}

/** `cursor` is empty on the first page. A page that was reached by a link leads back to the `first`. */
export function cursorPager(cursor, next, hrefOf, { first, back, forth }) {
  const previous = cursor ? trail().get(cursor) : "";
  const links = pager(
    { newer: cursor && hrefOf(previous), older: next && hrefOf(next) },
    [previous === undefined ? first : back, forth]);
  return links && Object.assign(links, { onclick: () => { if (next) remember(next, cursor); } });
}
