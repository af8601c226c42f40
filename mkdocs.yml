site_name: Seriatim
site_description: Statutory reserves and claim assignment for insurers
use_directory_urls: false # so that the built site also opens from a folder
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/generated_pages.py]
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [pipeline, kernels]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true }
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - index.md
  - tutorial.md
  - Inputs: [valuation-file.md, inforce.md, derived-columns.md, assumptions.md, mortality.md, scenarios.md, files.md]
  - Products: [products.md, life-products.md, annuity-products.md, indexed-products.md, writing-products.md, reconciliation.md]
  - Reserves: [reserves.md, assets.md, hedging.md, reinsurance.md]
  - Filing: [statutory.md, filed-reserves.md, net-premium-reserves.md, worked-example.md, standard-projection.md, vm22.md, valuation-manual.md]
  - Analysis: [analysis.md, quarter-end.md, greeks.md, pricing.md, quick-mode.md, model-points.md, forecasts.md]
  - Running: [cluster.md, gpu.md, large-inforce.md, run-folder.md, audit.md, performance.md]
  - Claims: [assignment.md, assignment-files.md, assignment-rules.md, claim-lifecycle.md, assignment-lookups.md, assignment-service.md, ledger.md]
  - Reference: [api.md, commands.md, changelog.md]
  - Developers: [contributing.md, design.md]
