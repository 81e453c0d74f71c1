"""The built-in rules, one to a module. A module that starts with an underscore serves the rules beside it."""
