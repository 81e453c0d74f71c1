"""The built-in rules, one to a module. Modules that start with an underscore hold what rules share."""
