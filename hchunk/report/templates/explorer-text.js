// Text and bytes, and what the explorer's other scripts share. explorer.py joins them all into one.
"use strict";

// Controls, bytes that are not UTF-8 (as lone surrogates), and whatever would have no width of its own.
const HIDDEN = /[\p{Cc}\p{Cs}\p{Zl}\p{Zp}]|^\p{Default_Ignorable_Code_Point}+$/u;
const BLANKS = new Map([["\n", "↵"], ["\t", "⇥"]]);
const INSIDE = "┆";

const byId = id => document.getElementById(id);
const count = number => number.toLocaleString("en");
const hex = (number, digits) => number.toString(16).padStart(digits, "0");
const segmenter = new Intl.Segmenter(), encoder = new TextEncoder();

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** The index of the last of the sorted `starts` that is at most `at`. */
function holding(starts, at) {
  let low = 0, high = starts.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (starts[middle] <= at) low = middle; else high = middle;
  }
  return low;
}

/** The text's grapheme clusters, each with its bytes and the text that is shown for it. */
function* cellsOf(text) {
  for (const {segment} of segmenter.segment(text)) {
    for (const cluster of HIDDEN.test(segment) ? segment : [segment]) {
      const code = cluster.codePointAt(0), stray = code >> 8 === 0xdc;
      const name = code < 0x80 || stray ? `\\x${hex(code & 0xff, 2)}` : `\\u${code > 0xffff ? `{${hex(code)}}` : hex(code, 4)}`;
      const shown = HIDDEN.test(cluster) ? BLANKS.get(cluster) ?? name : cluster;
      yield {text: cluster, shown, bytes: stray ? [code & 0xff] : [...encoder.encode(cluster)]};
    }
  }
}
