% Well-formed BIO tags, for models/tagger.onnx.

:- classes(['O', 'B-PER', 'I-PER', 'B-LOC', 'I-LOC']).

never('I-PER') :- \+ previous((predicted('B-PER') ; predicted('I-PER'))).
never('I-LOC') :- \+ previous((predicted('B-LOC') ; predicted('I-LOC'))).
