from seriatim.inputs.mortality import PRESCRIBED as PRESCRIBED
from seriatim.inputs.mortality import load_age_table as load_age_table
