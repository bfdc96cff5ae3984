"""The built-in filters: a module for each key of `recipe.filters.Filter`.

A module has `measure(texts, options)`. It returns an array for each measure that a `min_` or `max_` option
bounds, and may add a `label` for each text. It may also have:

ENGLISH    true if its rules assume spaces between words
ON_DEMAND  true if it is slow, so that it is given only the texts that earlier filters kept
HISTOGRAM  the measure whose spread `inspect` draws
check      `check(options)` refuses wrong options before any work
rewrite    `rewrite(texts, options)` returns new texts. `REWRITING` names the options that decide them,
           and the measure `left` is their length

If the options' `needs` names a function or a file, `measure` and `check` get it as a last argument.
"""
