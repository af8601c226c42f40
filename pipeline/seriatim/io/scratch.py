from seriatim.io.writing import is_disk_full as is_disk_full
from seriatim.io.writing import scratch_folder as scratch_folder
