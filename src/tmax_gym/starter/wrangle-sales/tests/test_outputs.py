import json
from pathlib import Path

EXPECTED = {
    "orders": 137,
    "revenue_cents": 18534773,
    "revenue_cents_by_month": {"2024-01": 6185772, "2024-02": 8847369, "2024-03": 3501632},
    "units_by_product": {
        "cable tray": 199,
        "chair, oak": 167,
        "desk lamp": 116,
        "standing desk": 152,
    },
}


def test_summary_is_correct():
    # Floats are read as text, so that 12.0 does not pass for the integer 12.
    assert json.loads(Path("/app/summary.json").read_text(), parse_float=str) == EXPECTED
