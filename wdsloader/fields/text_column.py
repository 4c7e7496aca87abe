"""The column of a text field, which is nearly always one plain member a sample."""

from wdsloader.errors import SampleFault
from wdsloader.fields.kind import BatchColumn
from wdsloader.media.text import decode_text


class TextColumn(BatchColumn):
    """Decodes plain members in one loop, and leaves all else, and all faults, to its kind."""

    def fill(self, some: range) -> None:
        rows, name = self.rows, self.name
        rows.data.wait(name, some)
        forms = rows.table.members[name]["form"]
        if forms.shape[1] > 1:
            self.decode_rows(some)
            return
        left = []
        for row, data in zip(some, rows.data.all_of(name, some), strict=True):
            is_plain = data is not None and forms.item(row).kind == "text"
            if not is_plain or rows.readings[row].fields[name].columns:
                left.append(row)
                continue
            try:
                self.values[row] = decode_text(data)  # type: ignore[arg-type]
            except SampleFault:
                left.append(row)
        if left:
            self.decode_rows(left)
