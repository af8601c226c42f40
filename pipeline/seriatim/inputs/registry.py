from seriatim.inputs.plans import product_labels as product_labels
