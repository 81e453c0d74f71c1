"""Builds notebooks, and reads them back."""

import json

import nbformat


def notebook(sources, as_string=False, **metadata):
    """None stands for a Markdown cell."""
    output = nbformat.v4.new_output("stream", text='"source": ["gc.collect()"]\n')
    cells = [
        nbformat.v4.new_markdown_cell("# Résumé") if source is None else nbformat.v4.new_code_cell(source)
        for source in sources
    ]
    for cell in cells:
        cell.source = cell.source if as_string else cell.source.splitlines(keepends=True)
        if cell.cell_type == "code":
            cell.update(outputs=[output], execution_count=7, metadata={"source": "mine"})
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}


def saved(fields, **options):
    return (json.dumps(fields, **{"indent": 1, "ensure_ascii": False, **options}) + "\n").encode()


def read(content):
    fields = nbformat.reads(content.decode("utf-8-sig"), as_version=4)
    nbformat.validate(fields)
    return [cell.pop("source").replace("\r\n", "\n") for cell in fields.cells], fields
