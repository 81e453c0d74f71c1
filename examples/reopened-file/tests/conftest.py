pytest_plugins = ["advisor.testing"]
