"""Raw text to trained, evaluated language models. The interface is the workflow; these modules are internal."""
