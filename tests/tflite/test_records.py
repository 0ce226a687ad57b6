"""The table of the operators' records, against LiteRT's schema."""

from tflite_models import schema

from nnjax.tflite._format.options import table
from nnjax.tflite._load import lists
from nnjax.tflite._load.operators import SPECS
from nnjax.tflite._targets.operators import RECORDS


def test_every_operator_that_loads_has_a_record():
    assert {kind for kind in SPECS if not kind.startswith(lists.PREFIX)} <= RECORDS.keys()


def test_records_name_only_what_the_schema_has():
    for kind, record in RECORDS.items():
        assert hasattr(schema.BuiltinOperator, kind)
        types = *(record.micro_types or ()), *record.integer_types, *record.type_versions
        assert all(hasattr(schema.TensorType, name.upper()) for name in types), kind
        assert all(hasattr(table(kind), field) for field in record.option_versions), kind
        assert record.fixed_output.keys() <= set(record.integer_types), kind
