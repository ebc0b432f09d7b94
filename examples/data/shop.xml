<schema name="shop-code">
  <system>You explain Python code in one or two sentences.</system>
  <module name="cart.py" src="shop/cart.py"/>
  <module name="discounts.py" src="shop/discounts.py"/>
  <module name="shipping.py" src="shop/shipping.py"/>
</schema>
