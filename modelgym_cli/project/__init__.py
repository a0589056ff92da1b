"""Makes every engine of a project file, and repeats no step whose inputs are as they were.

`reading` turns the file into `Target`s, by the `keys` that the commands' flags declare. `run` takes them through the
`steps`, which an `executor` runs, holds them to a `baseline`, and has `publishing` put those that pass in place.
"""
