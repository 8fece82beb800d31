"""Any answer as terminal text, JSON, CSV, HTML or a workbook. Nothing here knows an analysis by name."""
