% Rules of thumb on the three cultivars of the UCI wine data, written before any was measured.
:- features([Alcohol, MalicAcid, Ash, Alcalinity, Magnesium, Phenols, Flavanoids, Nonflavanoids,
             Proanthocyanins, Colour, Hue, Dilution, Proline]).
:- classes([barolo, grignolino, barbera]).

class(barolo) :- Alcohol > 13, Proline > 750, Flavanoids > 2.
class(grignolino) :- Alcohol < 13, Colour < 4.
class(barbera) :- Flavanoids < 1.5, Hue < 0.9, Dilution < 2.2.
