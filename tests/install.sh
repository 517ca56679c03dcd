# Trains with features, recommends and exports with the `ncf` on the PATH. `make test-install` runs it in an empty folder.
set -eu

awk 'BEGIN { print "user,item,time"; for (u = 0; u < 60; u++) for (n = 0; n < 8; n++) print "u" u ",i" (3 * (u + n) + u % 3) % 45 "," 1700000000 + n }' > log.csv
awk 'BEGIN { print "item,shelf,price"; for (i = 0; i < 45; i++) print "i" i ",s" i % 3 "," i + 0.5 }' > items.csv
printf 'item,shelf,price\narrival,s1,9.5\n' > arrivals.csv
printf 'user,item\nvisitor,i1\nvisitor,i4\n' > clicks.csv

ncf train log.csv --item-features items.csv --factors 8 --batch-size 200 --epochs 2 --out run
ncf recommend run -k 3 --out lists.csv
test "$(wc -l < lists.csv)" -eq 181
ncf recommend run --history clicks.csv --item-features arrivals.csv -k 50 | grep arrival
ncf export run
test -s run/export/item_vectors.npy
python -c 'import importlib.resources as r; assert r.files("ncf_jax.server").joinpath("page/index.html").is_file()'
