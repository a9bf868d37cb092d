"""Convert other benchmarking tools' result files to trace rows.

To support another tool, add a module with an `Importer` and list it in `registry.IMPORTERS`.
"""
