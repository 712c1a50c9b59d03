"""What a study's file is written with. `dlmjax reproduce` runs one; see docs/studies.md."""

from dlmjax.studies.spec import Arm, Measure, Row, Study, Table, highest, in_data, lowest, published

__all__ = ["Arm", "Measure", "Row", "Study", "Table", "highest", "in_data", "lowest", "published"]
